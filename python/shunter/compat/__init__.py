"""Other libraries' interfaces, served by Shunter."""
