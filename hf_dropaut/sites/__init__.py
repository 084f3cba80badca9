"""Sites as plain data, how they are found in a model, and how layers are attached to them."""
