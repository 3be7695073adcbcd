"""What is wrong with one record, before it is known where that record stands."""


class Unfit(ValueError):
    """Its text follows the record's place, as in "Line 3 of log.jsonl has no user message"."""
