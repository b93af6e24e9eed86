"""Every use of a library's private API, in one module for each library."""
