"""What the user asked for: option records, and the recipe files that hold them."""
