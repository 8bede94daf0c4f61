"""`predict`'s output as a data set, with the corrections that the user has made to it."""
