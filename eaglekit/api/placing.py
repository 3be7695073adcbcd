"""Put a staged output in place, and say so in its report."""

from dataclasses import replace

from eaglekit.conversion.staging import StagedOutput
from eaglekit.report.record import Report


def put_in_place(report: Report, staged: StagedOutput, *, overwrite: bool, renews: bool = False) -> Report:
    kept = staged.put_in_place(overwrite=overwrite, renews=renews)
    notes = [f"{file} is kept as it is: it is not as eaglekit wrote it." for file in kept]
    conversion = report.conversion and replace(report.conversion, written=True)
    return replace(report, conversion=conversion, notes=(*report.notes, *notes))
