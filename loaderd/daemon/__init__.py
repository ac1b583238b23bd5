"""The scheduler, the event loop around it, and the supervision of workers."""
