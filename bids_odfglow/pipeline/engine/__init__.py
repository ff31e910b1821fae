"""Running steps as Nipype nodes."""
