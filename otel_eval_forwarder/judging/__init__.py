"""The outbox, which has each pick judged once, and the judges."""
