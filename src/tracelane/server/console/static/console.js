// Progressive enhancement: every page works without this script.
// It adds the theme toggle, in-place loading of the span panel, and polling of running evals.
"use strict";

const PROGRESS_POLL_INTERVAL_MS = 700;
const AUTO_SEARCH_DELAY_MS = 100;

const rootElement = document.documentElement;
if (localStorage.theme) rootElement.dataset.theme = localStorage.theme;

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const currentTheme = rootElement.dataset.theme || systemTheme;
  const newTheme = currentTheme === "dark" ? "light" : "dark";
  rootElement.dataset.theme = newTheme;
  localStorage.theme = newTheme;
}

let selectedSpanLink;

async function showSpan(link) {
  selectedSpanLink = link;
  const response = await fetch(link.dataset.panel, { redirect: "error" }).catch(() => null);
  const html = response?.ok ? await response.text() : null;
  if (link !== selectedSpanLink) return; // a later selection superseded this request
  if (!html) {
    location.assign(link.href);
    return;
  }
  document.getElementById("panel").innerHTML = html; // the server's template has escaped all trace text
  document.querySelector(".waterfall [aria-current]")?.removeAttribute("aria-current");
  link.setAttribute("aria-current", "true");
  history.replaceState(null, "", link.href);
}

function handleClick(event) {
  const target = event.target.closest("[data-theme-switch], [data-panel], [data-confirm]");
  if (!target) return;
  const hasModifierKey = event.ctrlKey || event.metaKey || event.shiftKey;
  if (target.dataset.confirm) {
    if (!confirm(target.dataset.confirm)) event.preventDefault();
  } else if (!target.dataset.panel) {
    toggleTheme();
  } else if (!hasModifierKey) {
    event.preventDefault();
    showSpan(target);
  }
}

function handleKeyDown(event) {
  const row = event.target.closest(".waterfall li");
  const adjacentRow = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!adjacentRow) return;
  event.preventDefault();
  adjacentRow.firstElementChild.focus();
  showSpan(adjacentRow.firstElementChild);
}

async function pollRunProgress() {
  const html = await fetch(location.href).then((response) => response.text(), () => null);
  if (html) {
    const progress = new DOMParser().parseFromString(html, "text/html").getElementById("progress");
    if (!progress) {
      location.reload(); // the run has finished
      return;
    }
    document.getElementById("progress").replaceWith(progress);
  }
  setTimeout(pollRunProgress, PROGRESS_POLL_INTERVAL_MS);
}

// A search with no results yet loads its next page automatically, unless the user has focused an element.
function continueSearch(nextPageLink) {
  if (document.activeElement === document.body) location.replace(nextPageLink.href);
}

function initializePage() {
  for (const element of document.querySelectorAll("[data-origin]")) element.textContent = location.origin;
  if (document.getElementById("progress")) pollRunProgress();
  const nextPageLink = document.querySelector("[data-follow]");
  if (nextPageLink) setTimeout(() => continueSearch(nextPageLink), AUTO_SEARCH_DELAY_MS);
}

document.addEventListener("click", handleClick);
document.addEventListener("keydown", handleKeyDown);
document.addEventListener("DOMContentLoaded", initializePage);
