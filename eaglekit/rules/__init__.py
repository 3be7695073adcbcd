"""Static checks, and the catalogue that explains every finding."""
