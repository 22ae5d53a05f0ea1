"""Every use of another library's private API: one file for each library, with the reasons and the versions tested."""
