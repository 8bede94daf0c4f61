"""One loaded model, through which every command trains and answers."""
