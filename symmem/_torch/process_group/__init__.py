"""The ``"symmem"`` backend of torch.distributed. Importing this registers it.

From the top: ``adapters`` are the classes that torch sees, and ``backend`` has their methods. A
``communicator`` runs each call as one of the ``collectives``, which a ``scheduler`` keeps in order.
A collective runs over a ``transport``: shared memory on one host, or ``hosts``, which adds
``gloo``. Sends and receives go through ``messages``.
"""

import torch.distributed as dist

from . import adapters


def register() -> None:
    """Also the ``torch.distributed.backends`` entry point, with which no import is needed."""
    dist.Backend.register_backend(adapters.NAME, adapters.create, True, ["cpu"])


register()
