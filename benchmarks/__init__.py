"""Each feature timed beside its fastest peer. Run `make bench`."""
