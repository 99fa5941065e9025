"""Purges: erasing a trace, conversation, user or agent from every store, queue and replica."""
