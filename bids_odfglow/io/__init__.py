"""Files: dataset layouts, images, tables and models."""
