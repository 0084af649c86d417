name: Publish

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      COURSEKIT_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      COURSEKIT_CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          # The default torch brings gigabytes of CUDA, which the build does not use.
          pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
          pip install --constraint constraints.txt --editable '.[dev]'
      - name: Build the site and the PDF
        run: |
          python -m coursekit.publishing site
          python -m coursekit.publishing pdf --site _build/html
          cp _build/book.pdf _build/html/
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _build/html
      - uses: actions/upload-artifact@v4
        with:
          name: colab
          path: _build/html/colab
          if-no-files-found: error

  # Colab opens notebooks from a branch, not from a site.
  colab:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: colab
      - name: Replace the colab branch, if this workflow made it
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh auth setup-git
          bot='github-actions[bot]@users.noreply.github.com'
          git init --quiet --initial-branch colab
          git remote add origin "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          found=$(git ls-remote origin refs/heads/colab)
          tip=
          if [ -n "$found" ]; then
            # Ours is one commit, with no parent. At a depth of 1, any branch would look so.
            git fetch --quiet --depth 2 origin refs/heads/colab
            tip=$(git rev-parse FETCH_HEAD)
            if [[ "$(git log -1 --format='%P|%ce|%s' "$tip")" != "|$bot|Labs for Colab, from "* ]]; then
              echo "::error::The branch colab holds work that this workflow did not make. Rename it, and run this again."
              exit 1
            fi
          fi
          git add .
          git -c user.name='github-actions[bot]' -c user.email="$bot" \
            commit --quiet --message "Labs for Colab, from $GITHUB_SHA"
          git push --force-with-lease="colab:$tip" origin colab

  deploy:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
