"""The layouts that data comes in, with one file for each. `recognition.py` chooses among them."""
