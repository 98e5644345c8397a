"""Runs an example as torchrun would, without the seconds that each rank's imports take."""

import contextlib
import io
import os
import runpy
import sys

from multiproc.harness import run_ranks


def run_example_on_ranks(script, ranks, *arguments, prepare=lambda: None):
    """Returns what each rank printed. With no ranks, the script runs as under plain Python."""

    def body(me):
        if ranks:  # They meet at the harness's store, as they would at their agent's.
            os.environ.update(MASTER_ADDR=me.store.host, MASTER_PORT=str(me.store.port))
            os.environ.update(WORLD_SIZE=str(ranks), TORCHELASTIC_USE_AGENT_STORE="True")
        else:
            del os.environ["RANK"], os.environ["LOCAL_RANK"]
        prepare()
        sys.argv = [str(each) for each in (script, *arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        return output.getvalue()

    return run_ranks(body, ranks or 1, init=False)
