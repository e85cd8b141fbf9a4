"""`batched`: one function of a batch, served to many callers that each have one row."""
