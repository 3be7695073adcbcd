"""EAGLE-1 and EAGLE-2, with Meta's and Mistral's variants."""
