"""One typed function a job: paths and settings in, paths out."""
