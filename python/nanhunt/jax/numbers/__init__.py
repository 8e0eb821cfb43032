"""A step's numbers for the history, such as its loss and its rate, found by the data flow."""
