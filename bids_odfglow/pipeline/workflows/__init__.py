"""Builders of Nipype workflows, each with an `inputnode` and an `outputnode`.

They share these arguments: `out`, the output folder; `work`, a folder for files that a later run
may reuse; `gpu`; `threads`, the most for one step; and `name`. Sizes only guide the requests for
threads and memory.
"""
