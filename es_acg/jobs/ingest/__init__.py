"""The job behind `es-acg index` and `index.add`."""
