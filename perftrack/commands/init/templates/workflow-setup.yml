      # Set PERFTRACK_VENV in the runner's own .env file, to a virtual environment with torch, perftrack
      # and what the project imports. Without it, they are taken from the runner's PATH.
      - name: Choose the Python environment
        run: if [ -n "${PERFTRACK_VENV:-}" ]; then echo "$PERFTRACK_VENV/bin" >> "$GITHUB_PATH"; fi
