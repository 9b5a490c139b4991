"""The console, which shows a team's runs in a browser.

`routes` serves it and signs browsers in, and `files` has its files and their security headers. `static/` is the page
itself: plain ES modules that call the API with the team's key. Start there at `main.js`.
"""
