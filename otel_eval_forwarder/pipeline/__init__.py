"""The steps that `serve`, `sample` and `backfill` share: settle, read, pool, pace. No I/O."""
