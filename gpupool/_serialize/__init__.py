"""Values to payloads and back. The bytes of tensors and arrays travel beside any pickle, and never in it."""
