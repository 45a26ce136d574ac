      # PERFTRACK_VENV names a virtual environment on the runner, with torch, perftrack and what the
      # project imports. Without it, they are taken from the runner's PATH.
      - name: Choose the Python environment
        env:
          VENV: ${{ vars.PERFTRACK_VENV }}
        run: if [ -n "$VENV" ]; then echo "$VENV/bin" >> "$GITHUB_PATH"; fi
