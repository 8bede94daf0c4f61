"""A loaded model with its tokenizer and image settings, and generation. Needs no data set."""
