"""One function for each command. It only joins the parts below."""
