// Starts the page, and keeps it at the candidate and the tensor that the address names.

const sections = [...document.querySelectorAll(".comparison")];
const started = new Map();

async function route() {
  const query = new URLSearchParams(location.hash.slice(1));
  const section = sections[query.get("candidate") - 1] ?? document.querySelector("[data-worst]");
  const number = sections.indexOf(section);
  for (const each of sections) each.hidden = each !== section;
  document.querySelectorAll("nav a").forEach((tab, n) => tab.setAttribute("aria-current", n === number));
  if (!started.has(section)) {
    started.set(section, startComparison(section, sections.length > 1 ? { candidate: number + 1 } : {}));
  }
  await (await started.get(section))(query);
  document.body.dataset.ready = "";
}

function follow(hash) {
  if (location.hash === hash) route();
  else location.hash = hash;
}

addEventListener("hashchange", route);

// In a notebook's frame, a plain link would lead to the notebook's own address.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  follow(link.getAttribute("href"));
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  document.querySelector(".comparison:not([hidden]) input").focus();
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", repaint);
document.getElementById("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark.matches;
  dataset.theme = isDark ? "light" : "dark";
  repaint();
};

for (const code of document.querySelectorAll("[data-label=next] code")) code.after(copyButton(code));
shortenSources(document);
document.documentElement.classList.add("running");
route();
