// Brings one comparison's section to life.

/** Returns the function that shows the tensor which a link's query names. */
async function startComparison(section, prefix) {
  const part = (selector) => section.querySelector(selector);
  const data = await loadData(section);
  const link = (tensor) => `#${new URLSearchParams({ ...prefix, ...data.address(tensor) })}`;
  const open = (tensor) => follow(link(tensor));

  await showFeatured(part(".featured"), data, link);
  const markInPlots = showCourses(part(".courses"), data, open);
  showDrift(part(".drift"), data);
  const tree = new Tree(part(".tree"), data.modules, open);
  const widenFilters = startFilters(part(".browser"), data, tree);

  return async (query) => {
    const linked = query.has("tensor") ? data.at(query) : data.asked;
    const tensor = linked ?? data.featured ?? data.tensors[0];
    if (!tensor) return;
    widenFilters(tensor);
    tree.choose(tensor);
    markInPlots(tensor);
    const details = await data.details(tensor);
    if (tree.chosen !== tensor) return;
    const isLost = query.has("tensor") && !linked;
    part(".detail").replaceChildren(...(isLost
      ? [html("p", { class: "muted" }, `This report has no tensor ${query.get("tensor")}.`)]
      : detailOf(tensor, details, link(tensor), data.command)));
    part(".detail").className = `detail ${tensor.status}`;
    shortenSources(part(".detail"));
    const isBrowsing = part(".browser").contains(document.activeElement);
    if ((linked || isLost) && !isBrowsing) part(".detail").scrollIntoView({ block: "nearest" });
  };
}

async function showFeatured(figure, data, link) {
  if (!data.first) return;
  const { heat, values, isAboutValues } = await data.details(data.first);
  if (!heat || heat.picture.levels.length < 2) return;
  const [title, picture] = isAboutValues && values.largestError
    ? ["Candidate minus reference in ", errorByValue(values, 210)]
    : ["The error in ", heatMap(heat, 180)];
  const name = html("a", { href: link(data.first) }, html("code", {}, data.first.name));
  figure.append(html("figcaption", {}, html("span", { class: "muted" }, title), name), picture);
  figure.hidden = false;
}

/** Returns the function that clears whichever filters hide a tensor. */
function startFilters(browser, { tensors, featured }, tree) {
  const search = browser.querySelector("input");
  const selects = ["stage", "status", "step"].map((name) => browser.querySelector(`[name=${name}]`));
  const [stage, status, step] = selects;
  const distinct = (key) => [...new Set(tensors.map((tensor) => tensor[key]))];
  options(stage, [["", "all stages"], ...distinct("stage").map((name) => [name, name])]);
  const statuses = distinct("status").sort((a, b) => STATUSES.indexOf(a) - STATUSES.indexOf(b));
  options(status, [["", "all statuses"], ...statuses.map((name) => [name, name])]);
  options(step, [["", "all steps"], ...distinct("step").sort((a, b) => a - b).map((n) => [n, `step ${n}`])]);
  step.hidden = step.length <= 2;
  step.value = step.hidden ? "" : (featured ?? tensors[0]).step;

  const passes = (select, tensor) => !select.value || select.value === String(tensor[select.name]);
  const searched = () => {
    const words = search.value.toLowerCase().split(" ").filter(Boolean);
    return ({ name, other }) => words.every((word) => `${name} ${other}`.toLowerCase().includes(word));
  };
  const apply = () => {
    const chosen = selects.filter((select) => select.value).map(({ name, value }) => ({ name, value }));
    const found = tensors.filter((tensor) => chosen.every((each) => passes(each, tensor))).filter(searched());
    tree.show(found, !step.hidden && !step.value);
    const count = (list) => list.length.toLocaleString("en");
    browser.querySelector(".matches").textContent = `${count(found)} of ${count(tensors)} tensors`;
  };
  browser.querySelector(".filters").oninput = apply;
  search.onkeydown = ({ key }) => {
    if (key === "ArrowDown" || key === "Enter") tree.element.focus();
  };
  apply();

  return (tensor) => {
    if (tree.leaves.has(tensor)) return;
    for (const select of selects) {
      if (!passes(select, tensor)) select.value = select === step ? tensor.step : "";
    }
    if (!searched()(tensor)) search.value = "";
    apply();
  };
}
