"""One module for each analysis: work on one capture, then a merge of the small results."""
