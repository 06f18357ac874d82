"""Arguments and printing. Private: nothing imports it."""
