"""Registration of tensor images to a study template, and the moving of fields along with it."""
