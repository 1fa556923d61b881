"""`ppckpt check`: measures whether a command's job resumes exactly.

In the `ppckpt` process, `driver` starts the command several times through `process`, `compare`
finds the first difference, and `diagnosis` explains it. In the command's processes, `startup`
installs `scratch`, which keeps the job's files apart, and `probes`, which feed the `recorder`.
`records` has what the two sides write for each other.
"""
