"""What a drafter and a target are, apart from any file or engine. Nothing here needs torch."""
