"""The durable queue, and the senders that empty it."""
