// Autocomplete dialog for class names.
import { createElement, getElement, patchChildren } from "./dom.js";

const dialog = getElement("picker");
const input = getElement("picker-input");
const normalizeName = (name) => name.normalize("NFC").toLowerCase();

// Resolve to the selected name, or to null if the dialog is cancelled. `formatExisting` and `formatNew` return
// the caption of an option. Without `formatNew`, only `names` can be selected.
export function pickClassName(title, names, { formatExisting = (name) => name, formatNew, listNewFirst = false } = {}) {
  let options = [];
  let selectedIndex = 0;

  function filterOptions() {
    const text = input.value.trim();
    const query = normalizeName(text);
    const getRank = (name) => (normalizeName(name) === query ? -1 : normalizeName(name).indexOf(query));
    const matches = names.filter((name) => normalizeName(name).includes(query));
    options = matches.sort((a, b) => getRank(a) - getRank(b)).map((name) => [name, formatExisting(name)]);
    if (formatNew && text && !matches.some((name) => getRank(name) < 0)) {
      // Only prefix matches rank above the new name, so "mail" creates a class even if "email" exists.
      const insertIndex = listNewFirst ? 0 : matches.filter((name) => getRank(name) === 0).length;
      options.splice(insertIndex, 0, [text, formatNew(text)]);
    }
    selectedIndex = text ? 0 : -1;
    renderOptions();
  }

  function renderOptions() {
    const createOption = ([, caption], index) =>
      createElement("li", { role: "option", id: `option-${index}`, "aria-selected": index === selectedIndex }, caption);
    patchChildren(getElement("options"), options.map(createOption));
    input.setAttribute("aria-activedescendant", `option-${selectedIndex}`);
    getElement(`option-${selectedIndex}`)?.scrollIntoView({ block: "nearest" });
  }

  return new Promise((resolve) => {
    function selectOption(index) {
      if (!options[index]) return;
      dialog.close();
      resolve(options[index][0]);
    }
    input.oninput = filterOptions;
    input.onkeydown = (event) => {
      const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!offset) return;
      event.preventDefault();
      selectedIndex = Math.max(0, Math.min(options.length - 1, selectedIndex + offset));
      renderOptions();
    };
    input.form.onsubmit = (event) => {
      event.preventDefault();
      selectOption(selectedIndex);
    };
    getElement("options").onclick = (event) => selectOption([...getElement("options").children].indexOf(event.target));
    // The close event is asynchronous: a later call may already have reopened the dialog.
    dialog.onclose = () => dialog.open || resolve(null);
    getElement("picker-title").textContent = title;
    input.value = "";
    filterOptions();
    dialog.showModal();
  });
}
