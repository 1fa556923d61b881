"""A FUSE mount of a folder, which fails as its plan says: faulty_mount.py FOLDER POINT [K=V...]

Setting the attribute `user.plan` of the mount point to JSON changes the plan, and reading it gives
the number of faults since. In a plan, `call` names a call, and its `nth` use on each path fails
with `errno`; with no `nth`, every use does. With `late`, the call takes effect before it fails.
With `onto_a_file`, only a rename to a name that exists fails. With `forget`, the files that are
open now can never be read again.
"""

import collections
import errno
import json
import os
import sys

import mfusepy


class FaultyMount(mfusepy.Operations):
    use_ns = True

    def __init__(self, folder):
        self.folder = os.path.abspath(folder)  # libfuse changes the working directory.
        self.handles = set()
        self.setxattr("/", "user.plan", b"{}", 0)

    def setxattr(self, path, name, value, options, position=0):
        self.plan, self.uses, self.faults = json.loads(value), collections.Counter(), 0
        self.stale = set(self.handles) if self.plan.get("forget") else set()
        return 0

    def getxattr(self, path, name, position=0):
        if name != "user.plan":
            raise OSError(errno.ENOTSUP, name)
        return str(self.faults).encode()

    def attempt(self, call, path, function, *arguments):
        if call == self.plan.get("call") and path != "/" and ".fuse_hidden" not in path:
            self.uses[path] += 1
            if self.plan.get("nth") in (None, self.uses[path]):
                self.faults += 1
                if self.plan.get("late"):
                    function(*arguments)
                raise OSError(self.plan["errno"], call)
        return function(*arguments) or 0

    def getattr(self, path, fh=None):
        status = self.attempt("getattr", path, os.stat, fh or self.folder + path)
        times = {f"st_{t}time": getattr(status, f"st_{t}time_ns") for t in "acm"}
        return times | {f"st_{k}": getattr(status, f"st_{k}") for k in ("mode", "size", "nlink")}

    def readdir(self, path, fh):
        return [".", "..", *(self.attempt("readdir", path, os.listdir, self.folder + path) or ())]

    def mkdir(self, path, mode):
        return self.attempt("mkdir", path, os.mkdir, self.folder + path)

    def rmdir(self, path):
        return self.attempt("rmdir", path, os.rmdir, self.folder + path)

    def unlink(self, path):
        return self.attempt("unlink", path, os.unlink, self.folder + path)

    def rename(self, old, new):
        if self.plan.get("onto_a_file") and not os.path.exists(self.folder + new):
            return os.rename(self.folder + old, self.folder + new) or 0
        return self.attempt("rename", old, os.rename, self.folder + old, self.folder + new)

    def create(self, path, mode, fi=None):
        return self.attempt("create", path, os.open, self.folder + path, os.O_RDWR | os.O_CREAT)

    def open(self, path, flags):
        handle = self.attempt("open", path, os.open, self.folder + path, flags & ~os.O_DIRECT)
        self.handles.add(handle)
        return handle

    def truncate(self, path, length, fh=None):
        return os.truncate(self.folder + path, length) or 0

    def read(self, path, size, offset, fh):
        if fh in self.stale:
            self.faults += 1
            raise OSError(errno.ESTALE, path)
        return self.attempt("read", path, os.pread, fh, size, offset) or b""

    def write(self, path, data, offset, fh):
        return self.attempt("write", path, os.pwrite, fh, data, offset)

    def flush(self, path, fh):
        return self.attempt("flush", path, int)

    def fsync(self, path, datasync, fh):
        try:
            return self.attempt("fsync", path, int)
        except OSError:
            # As on Linux, the data is gone, and the next sync has nothing to report.
            os.pwrite(fh, bytes(os.fstat(fh).st_size), 0)
            raise

    def fsyncdir(self, path, datasync, fh):
        return self.attempt("fsyncdir", path, int)

    def release(self, path, fh):
        self.handles.discard(fh)
        self.stale.discard(fh)
        return os.close(fh) or 0


if __name__ == "__main__":
    uncached = {"direct_io": True, "attr_timeout": 0, "entry_timeout": 0}
    options = uncached | dict(option.split("=") for option in sys.argv[3:])
    mfusepy.FUSE(FaultyMount(sys.argv[1]), sys.argv[2], foreground=True, nothreads=True, **options)
