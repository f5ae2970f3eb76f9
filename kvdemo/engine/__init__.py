"""The engine. It has one holder of a cache, the `Checkpoint`, and two operations on it.

`read` puts more text behind a checkpoint, and `compress` makes one stretch of it smaller. Compressing a context at
once, reading it in chunks, extending it, and keeping a long answer or a chat small are all loops over those two.
Between them, `model_runner` feeds questions and new tokens to many checkpoints in one batch.
"""
