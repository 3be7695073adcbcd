"""The steps of a conversion. Each changes the plan and says why, or says why it was not needed."""
