for (const form of document.querySelectorAll("form.filters")) {
  const items = [...document.getElementById(form.dataset.list).children];
  const showMoreButton = document.querySelector(`button[data-more="${form.dataset.list}"]`);
  const pageSize = Number(form.dataset.pageSize);
  let maxVisibleCount = pageSize;
  let itemTexts;

  const applyFilters = () => {
    const searchTerms = form.querySelector("input").value.toLowerCase().split(/\s+/).filter(Boolean);
    const facets = [...form.querySelectorAll("select")].map((select) => select.value).filter(Boolean);
    if (searchTerms.length) itemTexts ??= items.map((item) => item.textContent.toLowerCase());
    let matchCount = 0;
    items.forEach((item, index) => {
      const isMatch =
        facets.every((facet) => item.dataset.facets.split(" ").includes(facet)) &&
        searchTerms.every((term) => itemTexts[index].includes(term));
      if (isMatch) matchCount += 1;
      const isHidden = !isMatch || matchCount > maxVisibleCount;
      if (item.hidden !== isHidden) item.hidden = isHidden;
    });
    form.querySelector("output").value = `${Math.min(matchCount, maxVisibleCount)} of ${matchCount} shown`;
    showMoreButton.hidden = matchCount <= maxVisibleCount;
  };

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    maxVisibleCount = pageSize;
    applyFilters();
  });
  showMoreButton.addEventListener("click", () => {
    maxVisibleCount += 4 * pageSize;
    applyFilters();
  });
  applyFilters();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#example']");
  if (!link) return;
  const example = document.querySelector(link.hash);
  for (let details = example; details; details = details.parentElement.closest("details")) details.open = true;
});
