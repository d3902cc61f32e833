"""Values: dtypes, LoDs, tensors and columns. Nothing here knows a byte layout."""
