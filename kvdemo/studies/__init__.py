"""Questions about one prompt or one method, each answered by many runs."""
