"""What the stock JAX client cannot do on any server, done for it.

Each module mends one thing, acts only on a byway backend, and is the only place that uses the
private names of JAX that it needs. Without them everything else still works.

A module's `install` is called once, and its `adopt` with each new backend that is a cluster.
"""
