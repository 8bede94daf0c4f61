"""Loading, the stateless decoder, and one short file for each model family."""
