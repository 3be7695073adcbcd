"""A report as text, JSON, Markdown, HTML, JUnit XML, SARIF or a model card."""
