import sys


def calls_of(codes, run, read=lambda frame: frame.f_code.co_name):
    """What `read` finds in each frame of those code objects that the profile hook sees during `run`."""
    found, previous = [], sys.getprofile()

    def hook(frame, event, _):
        if event == "call" and frame.f_code in codes:
            found.append(read(frame))

    sys.setprofile(hook)
    try:
        run()
    finally:
        sys.setprofile(previous)
    return found
