"""The command line: options in, rendering out. Modules here import `ops` only when they run."""
