"""One module a command. Each returns data and never prints."""
