"""What the server holds for each open page."""
