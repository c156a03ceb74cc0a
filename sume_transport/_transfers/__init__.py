"""`upload` and `download`."""

upload = upload_async = download = download_async = NotImplemented
